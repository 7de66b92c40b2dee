"""Starting, joining and inspecting Ray. Only `ray_compat` uses Ray's private or deprecated names."""
