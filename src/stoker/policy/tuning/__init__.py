"""What `stoker tune` may try, and which measurement it takes next."""
