"""Step methods: the translation between `pm.sample` and the mathematics."""
