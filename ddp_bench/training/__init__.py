"""Code that runs inside the user's training job."""
