# Mixtral 8x7B for llama.cpp.
source: mistralai/Mixtral-8x7B-Instruct-v0.1

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
