"""The formulas, as functions of tensors with any leading ensemble dimensions."""
