"""`dflash-forge compare`"""
