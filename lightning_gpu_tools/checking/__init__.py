"""The member of ``GPUParticipationChecker``, and its parts."""
