# Qwen3-VL 4B for llama.cpp, with its vision encoder.
source: Qwen/Qwen3-VL-4B-Instruct

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
