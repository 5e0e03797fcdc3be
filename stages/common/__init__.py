"""What the stages share: options, the context and the artifact store."""
