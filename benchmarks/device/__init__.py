"""jaxml beside a few lines of plain PyTorch on the same device. Each side of a row runs in a fresh process."""
