# Qwen3.5 35B, a mixture of 256 experts, for llama.cpp, with its vision encoder and draft head.
source: Qwen/Qwen3.5-35B-A3B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
