"""Every public call and command, timed beside the fastest peer or a plain version."""
