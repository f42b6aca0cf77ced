# Granite 3.3 8B as GGUF, ONNX and OpenVINO.
source: ibm-granite/granite-3.3-8b-instruct

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
