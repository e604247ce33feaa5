"""What several test modules share. Import it as `support`."""
