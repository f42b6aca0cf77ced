# SmolVLM 256M for llama.cpp, with its vision encoder.
source: HuggingFaceTB/SmolVLM-256M-Instruct

targets:
  q8_0: {format: gguf, type: Q8_0}
