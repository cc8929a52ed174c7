"""The suite needs torch, NumPy and pytest. A test that needs one of these modules too is skipped without it."""

OPTIONAL_MODULES = (
    "PIL", "ase", "expecttest", "faiss", "hypothesis", "matplotlib", "onnx", "onnxruntime", "onnxscript", "scipy",
    "sklearn", "tqdm", "vesin",
)  # fmt: skip
