from _headwise_launcher import main

main()
