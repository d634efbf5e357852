"""The member of ``GPUDoctor``, and its parts."""
