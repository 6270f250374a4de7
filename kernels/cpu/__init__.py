"""The native CPU back end. Its kernels are in csrc/, and are built when the package is installed."""
