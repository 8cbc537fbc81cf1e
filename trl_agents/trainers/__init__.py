"""The trainers and their configs."""
