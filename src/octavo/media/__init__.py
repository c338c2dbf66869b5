"""Pictures, from a URL or a file to the tiles that a tower reads. Pillow is imported only where one is decoded."""
