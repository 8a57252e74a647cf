"""`dflash-forge diff`"""
