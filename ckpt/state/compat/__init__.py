"""Every use of TorchRec's private attributes. When TorchRec changes, these files may have to. Written for 1.8."""
