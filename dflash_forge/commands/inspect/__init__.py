"""`dflash-forge inspect`"""
