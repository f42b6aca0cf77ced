# Qwen3.5 4B for llama.cpp, with its vision encoder.
source: Qwen/Qwen3.5-4B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
