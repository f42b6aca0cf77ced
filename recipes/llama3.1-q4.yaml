# Llama 3.1 for llama.cpp. The model is gated: accept its licence on the Hub and set HF_TOKEN.
source: meta-llama/Llama-3.1-8B-Instruct

targets:
  f16: {format: gguf, type: f16}
  q4_k_m: {format: gguf, type: Q4_K_M}
