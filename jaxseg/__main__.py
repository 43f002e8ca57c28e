from jaxseg.cli import main

main()
