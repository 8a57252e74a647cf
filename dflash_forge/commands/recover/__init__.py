"""`dflash-forge recover`"""
