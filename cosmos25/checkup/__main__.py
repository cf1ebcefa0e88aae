"""`python -m cosmos25.checkup`"""

from cosmos25.checkup.report import main

main()
