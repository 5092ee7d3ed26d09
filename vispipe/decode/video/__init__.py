"""Opens clips, and decodes chosen frames of them with PyAV."""
