# Qwen3.5 35B, of 256 experts and without its vision, for llama.cpp.
source: Qwen/Qwen3.5-35B-A3B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
