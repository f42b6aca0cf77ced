# Gemma 4 26B, a mixture of 128 experts, for llama.cpp, with its vision encoder.
source: google/gemma-4-26B-A4B-it

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
