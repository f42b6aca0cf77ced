# Qwen3 30B, a mixture of 128 experts, for llama.cpp.
source: Qwen/Qwen3-30B-A3B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
