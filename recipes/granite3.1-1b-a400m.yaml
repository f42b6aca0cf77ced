# Granite 3.1 1B-A400M, a mixture of experts, as GGUF, ONNX and OpenVINO.
source: ibm-granite/granite-3.1-1b-a400m-instruct

targets:
  q4_k_m: {format: gguf, type: Q4_K_M}
  onnx: {format: onnx, type: int4}
  openvino: {format: openvino, type: int4}
