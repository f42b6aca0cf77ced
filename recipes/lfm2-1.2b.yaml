# LFM2 1.2B for llama.cpp.
source: LiquidAI/LFM2-1.2B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
