"""The GPU report: tests, nano's round trips and speed targets. It also runs on Python 3.12."""
