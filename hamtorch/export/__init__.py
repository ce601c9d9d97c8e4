"""A memory or a network in the formats of other tools."""

from hamtorch.export.csv import export_csv
from hamtorch.export.nir import export_nir
from hamtorch.export.onnx import export_onnx
from hamtorch.export.verilog import export_verilog

__all__ = ["export_csv", "export_nir", "export_onnx", "export_verilog"]
