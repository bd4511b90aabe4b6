# Installed into etc/ipython/startup, so every IPython of this environment runs it. With NBMEM_AUTOLOAD=1 it
# loads nbmem. It runs in the user's namespace, which is why it binds no name.
if __import__("os").environ.get("NBMEM_AUTOLOAD", "").lower() in ("1", "true", "yes", "on"):
    __import__("IPython").get_ipython().extension_manager.load_extension("nbmem")
