"""Running a user's module without changing it, or anything that other threads see."""
