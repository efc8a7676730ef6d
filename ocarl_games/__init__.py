"""The games other than Hunter. Only hunter_env.py imports them, and only when asked for one."""
