"""What a running job sees from inside its container."""
