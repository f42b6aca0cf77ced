"""OpenVINO IR, for openvino and openvino-genai."""
