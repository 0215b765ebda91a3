"""The questions that users ask of a panel, each answered with its checks."""
