"""The built-in engine: one HTTP front that schedules, and tp x pp ranks that compute."""
