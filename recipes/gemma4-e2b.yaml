# Gemma 4 E2B for llama.cpp, with its vision encoder.
source: google/gemma-4-E2B-it

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
