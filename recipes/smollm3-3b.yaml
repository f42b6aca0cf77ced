# SmolLM3 3B as GGUF, ONNX and OpenVINO.
source: HuggingFaceTB/SmolLM3-3B

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
