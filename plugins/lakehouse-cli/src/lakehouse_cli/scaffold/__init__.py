"""Makes a new tap: `origin` finds the git URL that it installs the kit from, and `package` writes its files."""
