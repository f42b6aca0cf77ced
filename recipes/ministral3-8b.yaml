# Ministral 3 8B as GGUF, ONNX and OpenVINO, without its vision encoder.
source: mistralai/Ministral-3-8B-Instruct-2512

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
