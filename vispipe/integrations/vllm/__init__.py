"""The parts of the plugin for vLLM. Only `connector` imports vLLM."""
