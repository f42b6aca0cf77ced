# Qwen3.5 4B, without its vision, for llama.cpp.
source: Qwen/Qwen3.5-4B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
