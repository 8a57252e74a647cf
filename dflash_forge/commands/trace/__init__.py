"""`dflash-forge trace`"""
