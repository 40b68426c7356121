"""The text format of Yahoo's Webscope logs."""
