"""The stream contract in which a stream calls its tap. It stays only until each tap yields its messages."""
