"""Click logs from tables: encoding of batches of Arrow columns as actions, rewards and features."""
