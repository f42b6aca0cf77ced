# Phi-4-mini as GGUF, ONNX and OpenVINO.
source: microsoft/Phi-4-mini-instruct

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
