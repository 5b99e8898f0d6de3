"""Is a run in progress stable, and if not, why not?"""
